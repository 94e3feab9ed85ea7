export A=1 B='two  words
and a line'
greet() { echo hello; }; export -f greet
script job.sh <<'E'
echo "${A-unset}|${B-unset}|${C-unset}|${HOME:+home}|$(greet 2>/dev/null)"; srun /usr/bin/printenv A || true
E
finish $(submit -o all job.sh) $(submit -e /dev/null --export=NONE -o nothing job.sh) \
    $(submit -o some --export=A,C=3 job.sh) $(submit -o more --export=ALL,C=x=y job.sh)
