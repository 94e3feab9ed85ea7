a=$(submit -H -o /dev/null --wrap "$WAIT_FOR_GO; echo a >>order"); b=$(submit -o /dev/null -d after:$a --wrap 'echo b >>order; touch go')
await shows $b %r Dependency; scontrol release $a; finish $a $b
