a=$(submit -a 1-3 -o /dev/null --wrap "case \$SLURM_ARRAY_TASK_ID in 2) exit 1;; 3) $WAIT_FOR_GO;; esac")
b=$(submit -a 1-3 -o b%a -d aftercorr:$a --wrap true); c=$(submit -o c -d afterok:${a}_1 --wrap true)
d=$(submit -o d -d afterany:$a --wrap true)
await test -e b1 -a -e c; ls; touch go; await test -e b3 -a -e d; scancel $b; finish $b $c $d
