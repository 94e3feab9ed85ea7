a=$(submit -o /dev/null --wrap 'exit 3'); b=$(submit -o /dev/null --wrap 'kill -9 $$')
c=$(submit -o missing/out --wrap 'touch ran')
finish $a $b $c; outcome $a; outcome $b; squeue -h -t all -j $c -o %T
