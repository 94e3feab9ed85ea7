id=$(submit -H -a 1-6 -o %a.out --wrap true)
scancel ${id}_2 "${id}_[4-5]"; squeue -h -r -j $id -o '%i %F %K' | sort; scontrol release $id; finish $id
