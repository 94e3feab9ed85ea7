echo 'variables $SHAPE' | script job.sh
for shape in -n3 -N2 '-N2 -n4' '-N2 -n3 -c2' '-n6' '-N3 --ntasks-per-node=2' '-n5 --ntasks-per-node=2' '--exclusive' \
    '-N2 -n2 --exclusive' '-n2 -c3 --mem=1G'; do
    finish $(submit $shape -o "$shape" job.sh)
done
