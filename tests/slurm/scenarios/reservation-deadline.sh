status salloc --no-shell -t 10 --deadline=now+5minutes
id=$(submit -t 10 --deadline=now+5minutes --wrap true); finish $id; outcome $id
