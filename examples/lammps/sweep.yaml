# In this folder: covey run sweep.yaml
strict: true
tasks:
  prepare:
    run: mkdir -p out
  simulate:
    run: lmp -in in.lj -var T {temp} -var seed {seed} -log out/{temp}-{seed}.log
    sweep: {temp: [0.5, 1.0, 2.0], seed: 1-2}
    ranks: 2
    after: [prepare]
    inputs: [in.lj]
    outputs: ["out/{temp}-{seed}.log"]
  analyse:
    run: python3 analyse.py out
    after: [simulate]
    outputs: [out/energies.csv]
