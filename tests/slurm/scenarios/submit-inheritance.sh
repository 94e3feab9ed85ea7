echo 'variables $SHAPE JOB_NAME; touch done' | script child.sh; echo 'sbatch -o out child.sh' | script parent.sh
finish $(submit -N1 -n2 -c2 --mem=200 -J parent -o /dev/null parent.sh); await test -e done
