script job.sh <<'E'
trap 'echo script >>log' USR1
srun perl -e '$SIG{USR2} = sub { `echo step >>log`; exit }; `touch ready`; sleep 1 while 1' &
until wait; do :; done
E
id=$(submit -o /dev/null job.sh); await test -e ready
scancel -b -s USR1 $id; await test -e log; scancel --signal=USR2 $id; finish $id; outcome $id
