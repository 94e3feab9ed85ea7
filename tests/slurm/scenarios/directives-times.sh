for limit in 5 2:30 1:02:03 2-3 1-02:03 1-0:0:1 0 UNLIMITED 90:00 100:00:00; do
    id=$(submit -H -t $limit --wrap true); squeue -h -j $id -o "$limit %l"; scancel $id
done
