#!/bin/bash
# Starts Debian's Grid Engine on this host of the test bed: the master on head, and then an execution daemon on a node.
# `install` has unpacked it. A node has 4 slots, and may submit. The parallel environment `pair` gives 2 slots on each
# host, `fill` fills one host after another, and `loose` is like `pair` but allows no `qrsh -inherit`.
set -eu
files=/var/cache/covey-testbed/gridengine
export SGE_ROOT=/run/sge SGE_CELL=default SGE_QMASTER_PORT=6444 SGE_EXECD_PORT=6445
export PATH=$SGE_ROOT/bin/lx-amd64:$PATH
common=$SGE_ROOT/default/common

mkdir -p $common $SGE_ROOT/{bin,utilbin,lib,spool/{qmaster,execd,db}}
for folder in bin utilbin lib; do ln -sfn $files/usr/lib/gridengine $SGE_ROOT/$folder/lx-amd64; done
ln -sfn $files/usr/share/gridengine/util $SGE_ROOT/util
echo head >$common/act_qmaster
sed -e "s/sgeadmin/none/; s,/usr/sbin,$SGE_ROOT/bin,; s,/var/spool/gridengine/spooldb,$SGE_ROOT/spool/db," \
    -e "s,/var/spool/gridengine,$SGE_ROOT/spool," $files/usr/share/gridengine/default-bootstrap >$common/bootstrap

if [[ $HOSTNAME != head ]]; then
    exec sge_execd
fi
if [[ -e $SGE_ROOT/configuration ]]; then
    exec sge_qmaster
fi

sed -E -e "s,/var/spool/gridengine,$SGE_ROOT/spool,; s/^(min_.id) .*/\1 0/; s,^mailer .*,mailer /bin/true," \
    -e 's/^(load_report_time) .*/\1 00:00:02/; s/^(execd_params) .*/\1 ENABLE_ADDGRP_KILL=true/' \
    $files/usr/share/gridengine/default-configuration >$SGE_ROOT/configuration
export LD_LIBRARY_PATH=/usr/lib/gridengine
spoolinit berkeleydb libspoolb $SGE_ROOT/spool/db init
spooldefaults.bin configuration $SGE_ROOT/configuration
spooldefaults.bin complexes $SGE_ROOT/util/resources/centry
spooldefaults.bin usersets $SGE_ROOT/util/resources/usersets
spooldefaults.bin managers root
env -u LD_LIBRARY_PATH sge_qmaster
for _ in {1..100}; do qconf -sh && break; sleep 0.1; done

qconf -as head,n1,n2,n3,n4
qconf -ah n1,n2,n3,n4
qconf -ssconf | sed -E 's/^(schedule_interval) .*/\1 0:0:1/; s/^(job_load_adjustments) .*/\1 NONE/' >$SGE_ROOT/draft
qconf -Msconf $SGE_ROOT/draft
add_environment() {
    printf '%s\n' "pe_name $1" "allocation_rule $2" "control_slaves $3" 'slots 99' 'job_is_first_task TRUE' \
        'urgency_slots min' {user_lists,xuser_lists,start_proc_args,stop_proc_args,qsort_args}' NONE' \
        'accounting_summary FALSE' >$SGE_ROOT/draft
    qconf -Ap $SGE_ROOT/draft
}
add_environment pair 2 TRUE
add_environment fill '$fill_up' TRUE
add_environment loose 2 FALSE
qconf -sq | sed -E -e 's/^qname .*/qname all.q/; s/^hostlist .*/hostlist n1 n2 n3 n4/; s/^slots .*/slots 4/' \
    -e 's/^pe_list .*/pe_list pair fill loose/; s/^load_thresholds .*/load_thresholds NONE/' \
    -e 's,^tmpdir .*,tmpdir /run/scratch,; s/^h_rt .*/h_rt 1:00:00/' >$SGE_ROOT/draft
qconf -Aq $SGE_ROOT/draft
