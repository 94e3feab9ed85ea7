held=$(submit -H --wrap true); other=$(submit -o /dev/null --wrap "$WAIT_FOR_GO; echo other >>order")
a=$(submit -o a -d afterok:$held --wrap true); b=$(submit -o b -d afterok:$held --wrap 'echo b >>order')
scontrol update JobId=$a Dependency=; scontrol update job=$b dependency=afterany:$other
status scontrol update jobid=$other dependency=afterok:x; status scontrol update jobid=6000000 dependency=
finish $a; touch go; finish $b; scancel $held
