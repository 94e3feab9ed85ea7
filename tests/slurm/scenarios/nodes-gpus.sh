script job.sh <<'E'
variables $SHAPE; echo $CUDA_VISIBLE_DEVICES; srun -l printenv CUDA_VISIBLE_DEVICES | sort
E
for shape in --gres=gpu:1 '-N2 --gpus-per-node=2' -G2 '-n2 --gpus-per-task=1'; do finish $(submit $shape -o "$shape" job.sh); done
