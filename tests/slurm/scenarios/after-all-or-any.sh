held=$(submit -H -o /dev/null --wrap true); quick=$(submit -o /dev/null --wrap true)
both=$(submit -o /dev/null -d afterok:$quick,afterany:$held --wrap 'echo both >>order')
finish $(submit -o /dev/null -d "afterok:$held?afterok:$quick" --wrap 'echo either >>order')
squeue -h -j $both -o %t; scancel $held; finish $both; finish $(submit -o unknown -d afterok:6000000 --wrap true)
