script job.sh <<'E'
trap 'await test -e go; echo terminated >>log; exit 0' TERM; touch ready; sleep 600 & wait; sleep 600 & wait
E
id=$(submit -o /dev/null job.sh); a=$(submit -H -J to-cancel --wrap true); b=$(submit -H -J to-keep --wrap true)
await test -e ready; scancel $id; touch go; scancel --name=to-cancel; finish $id $a
squeue -h -t all -j $id,$a,$b -o '%j %T' | sort; scancel -t PENDING -n to-keep; status scancel; status scancel x
