#!/bin/bash
# Starts the OpenPBS that is installed under $1 on this host of the test bed: the server on head, and then a MoM on a node.
# Its data service needs PostgreSQL. The server keeps its defaults, but for root's jobs, history and speed.
set -eu
export PBS_CONF_FILE=/run/pbs/pbs.conf PATH=$1/bin:$1/sbin:$PATH
home=/run/pbs/home
is_head=$([[ $HOSTNAME == head ]] && echo 1 || echo 0)

if [[ -e $PBS_CONF_FILE ]]; then
    exec pbs_server
fi
mkdir -p /run/pbs
printf '%s\n' "PBS_EXEC=$1" PBS_HOME=$home PBS_SERVER=head PBS_START_{SERVER,SCHED,COMM}="$is_head" \
    PBS_START_MOM=$((1 - is_head)) PBS_SCP=/usr/bin/scp PBS_TMPDIR=/run/scratch >$PBS_CONF_FILE
mkdir -p $home/{aux,checkpoint,{comm,mom,sched,server}_logs,sched_priv,spool,undelivered}
mkdir -p $home/{mom_priv/{hooks/tmp,jobs},server_priv/{accounting,hooks/tmp,jobs,topology}}
chmod 750 $home/{mom,sched,server}_priv
chmod 1777 $home/{spool,undelivered}
echo PATH=/bin:/usr/bin >$home/pbs_environment

if ((!is_head)); then
    printf '%s\n' '$clienthost head' '$usecp *:/ /' '$max_check_poll 2' '$min_check_poll 1' >$home/mom_priv/config
    pbs_mom
    exit
fi
cp "$1"/etc/pbs_sched_config $home/sched_priv/sched_config
for name in dedicated_time holidays resource_group; do cp "$1/etc/pbs_${name%_time}" $home/sched_priv/$name; done
install -d -o postgres /run/postgresql
"$1/libexec/pbs_habitat"
pbs_comm
pbs_sched
pbs_server
for _ in {1..100}; do qstat -B && break; sleep 0.2; done
qmgr -c "set server acl_roots=root, job_history_enable=true, scheduler_iteration=2, mailer=/bin/true"
for node in n1 n2 n3 n4; do qmgr -c "create node $node resources_available.ncpus=4"; done
