#!/bin/bash
# Process 1 of the host named $1, started in fresh namespaces and in the test bed's directory.
# It says when its cable may be plugged in and when it is up. It powers off when its input ends.
set -eux
exec 3<&0 4>&1 </dev/null >&2
name=$1

echo "$name" >/proc/sys/kernel/hostname
mount -t sysfs none /sys
mount -t tmpfs -o mode=0755 none /run
mkdir /run/{testbed,munge,mysqld,slurmctld,slurmd,sshd}
install -d -m 1777 /run/scratch
mount --bind . /run/testbed
for entry in etc/*; do mount --bind "$entry" "/$entry"; done
# What root's shell does as it starts is no part of the cluster. pyenv takes a lock there, which a kill would leave behind.
for file in ~root/.{bashrc,bash_profile,profile}; do [[ ! -f $file ]] || mount --bind /dev/null "$file"; done
# The first has the cache times of a default NFS mount, and the second those of one with actimeo=1.
mkdir /run/{nfs,nfs-brief}
./nfs_client exports/nfs /run/nfs 3 30 3<&- 4>&-
./nfs_client exports/nfs-brief /run/nfs-brief 1 1 --atomic-appends 3<&- 4>&-
# A node's GPUs are only device files, by which Slurm and covey both count them. Behind them are /dev/zero and /dev/full.
mkdir /run/dev
mount -t tmpfs -o mode=0755 none /run/dev
cp -ax /dev/. /run/dev
rm -f /run/dev/nvidia[0-9]*
if [[ $name != head ]]; then
    mknod -m 666 /run/dev/nvidia0 c 1 5
    mknod -m 666 /run/dev/nvidia1 c 1 7
fi
mount --bind /dev/pts /run/dev/pts
mount --move /run/dev /dev
mount -t tmpfs none /dev/shm

echo unplugged >&4
read -r address <&3
ip address add "$address/24" dev eth0
ip link set lo up
ip link set eth0 up

retry() { for _ in {1..600}; do "$@" && return; sleep 0.1; done; false; }

start_daemons() {
    local log=/run/testbed/log/$name
    munged --force --key-file /run/testbed/munge.key --seed-file /run/munge/seed --log-file "$log-munged.log"
    /usr/sbin/sshd -E "$log-sshd.log"
    if [[ $name == head ]]; then
        local database=(--no-defaults --user=root --datadir=/run/mysqld/data --innodb-log-file-size=4M)
        database+=(--tmpdir=/run/mysqld) # Its files are named by process id, and other test beds have the same ids.
        mariadb-install-db "${database[@]}"
        mariadbd "${database[@]}" --skip-networking &
        retry mariadb-admin --no-defaults status
        # If slurmdbd has to make this itself, all its queries fail with Debian 13's client library.
        mariadb-admin --no-defaults create slurm_acct_db
        slurmdbd
        retry sacctmgr list cluster
        slurmctld
        retry sinfo
    else
        slurmd
        retry scontrol show slurmd
    fi
}
start_daemons 3<&- 4>&-

echo up >&4
# Bash reaps the host's orphans meanwhile.
read -r <&3
