for n in 1 2 3; do ids+=" $(submit -J one-by-one -d singleton -o /dev/null --wrap "echo $n >>order; $WAIT_FOR_GO; echo $n >>order")"; done
finish $(submit -J another -d singleton -o /dev/null --wrap 'touch go') $ids
