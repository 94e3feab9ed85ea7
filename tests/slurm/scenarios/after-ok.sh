a=$(submit -o /dev/null --wrap "$WAIT_FOR_GO; echo a >>order"); b=$(submit -o /dev/null -d afterok:$a --wrap 'echo b >>order')
c=$(submit -o /dev/null --dependency=afterok:$a:$b --wrap 'echo c >>order')
await shows $c %r Dependency; squeue -h -j $c -o '%T %E'; touch go; finish $c
