script job.sh <<'E'
#SBATCH -N1 -n2 -o /dev/null
for n in 1 2; do srun -n1 --exact sh -c "touch $n; $WAIT_FOR_GO" & done
await test -e 1 -a -e 2; srun -n1 --exact --immediate=1 true; echo "a third: $?" >>log
srun -n1 --overlap touch go; wait
for n in 1 2; do srun -n1 sh -c 'echo in >>log; sleep 0.2; echo out >>log' & done; wait
E
finish $(submit job.sh)
