id=$(submit -o out --wrap 'touch ready; exec sleep 600'); await test -e ready
scontrol update jobid=$id name=renamed comment=why; squeue -h -j $id -o '%j %k'
scancel $id; finish $id; outcome $id; status scontrol hold $id; scontrol write batch_script $id - | tail -1
