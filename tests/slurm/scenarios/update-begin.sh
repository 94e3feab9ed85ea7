late=$(submit -o late --begin=now+1hour --wrap true); await shows $late %r BeginTime
due=$(($(date +%s) + 2)); soon=$(submit -o soon -b "$(date -d @$due +%FT%T)" --wrap "[ \$(date +%s) -ge $due ] && echo in time")
scontrol uhold $late; await shows $late %r JobHeldUser; scontrol update jobid=$late StartTime=now; scontrol release $late
finish $late $soon; status sbatch --begin=now+2hours --deadline=now+1hour --wrap true
