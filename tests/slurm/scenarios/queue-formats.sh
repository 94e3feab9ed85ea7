id=$(submit -H -J a-rather-long-name -t 90 -N2 -p main --wrap true); array=$(submit -H -J formats -p main -a 1-9:2%2 --wrap true)
squeue -j $id; squeue -l -h -j $id; squeue -j $id -o 'x%.9i|%10j|%.3t|%T|%D|%C|%M|%L|%N|%Z'
squeue -j $id -O 'JobID,Name:8,State:.12,NumNodes:|'; squeue -h -n formats -o '%i %K' -u "$(id -un)" -t pd
squeue -h -n formats -t R; status squeue -j 6000000; scancel $id $array; finish $id $array
squeue -h -j $id; squeue -h -j $id --states=all -o %T; scontrol show hostnames 'a[08-10],b'; scontrol show hostlist a1,a2,a3,b
