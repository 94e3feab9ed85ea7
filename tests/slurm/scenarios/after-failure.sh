bad=$(submit -o /dev/null --wrap "$WAIT_FOR_GO; exit 1")
any=$(submit -o any -d afterany:$bad --wrap true); notok=$(submit -o notok -d afternotok:$bad --wrap true)
bare=$(submit -o bare -d $bad --wrap true); never=$(submit -o never -d afterok:$bad --wrap true)
killed=$(submit -o killed -d afterok:$bad --kill-on-invalid-dep=yes --wrap true)
touch go; finish $any $notok $bare $killed; await shows $never %r DependencyNeverSatisfied
squeue -h -j $never -o '%t %E'; squeue -h -t all -j $killed -o %T; scancel $never
