echo old | tee append.out truncate.out >default.out; echo input >in.txt; mkdir sub; echo nested >sub/in.txt
finish $(submit --open-mode=append -o append.out --wrap 'echo new') $(submit -o default.out --wrap 'echo new') \
    $(submit --open-mode=truncate -o truncate.out -e truncate.out -i in.txt --wrap 'cat; echo err >&2; echo more') \
    $(submit -D sub -o out -i in.txt --wrap 'cat; pwd; echo $SLURM_SUBMIT_DIR') $(submit -o none --wrap 'echo lost')
