#!/bin/bash
# Runs a command with the /usr, /etc and /var of a Debian 13, which is made in the folder $1 the first time.
# All other folders are the machine's, so the checkout and its Python stay. Nothing that it starts outlives it.
set -eu
folder=$1
shift

if [[ ! -e $folder/usr/sbin/policy-rc.d ]]; then
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -n 1)
    debootstrap --variant=minbase --include=ca-certificates,make,procps,python3 trixie "$folder" "$mirror" >&2
    echo force-unsafe-io >"$folder/etc/dpkg/dpkg.cfg.d/unsafe-io"
    touch "$folder/etc/hosts"
    # No package may start its daemon. Only the test bed does, on hosts that have no route out.
    printf '#!/bin/sh\nexit 101\n' | install /dev/stdin "$folder/usr/sbin/policy-rc.d"
fi

exec unshare --pid --fork --kill-child --mount-proc bash -euc '
    mount -t tmpfs -o mode=0755 none /run
    mount --bind -o ro /proc/sys /proc/sys # Packages would set parameters of the whole kernel.
    for part in var etc usr; do mount --bind "$0/$part" "/$part"; done
    "$@"; exit' "$folder" "$@"
