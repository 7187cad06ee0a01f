# For scripts/fault-run-ha. The judge needs workers whose size stays the same.
services:
  worker:
    command: worker --run-as fairq-task --cpus 4 --fake-gpus 2x10GiB
    deploy: { replicas: 3 }
