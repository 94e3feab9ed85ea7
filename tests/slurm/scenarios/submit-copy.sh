printf '#!/usr/bin/perl\n#SBATCH -o out\nprint "first @ARGV\\n";\n' >job.pl
id=$(submit --hold job.pl x y); echo 'print "second\n";' >>job.pl
await shows $id %r JobHeldUser; scontrol release $id; finish $id
