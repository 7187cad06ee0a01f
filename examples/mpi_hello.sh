#!/bin/sh
# Starts one MPI process on each booked core of two workers:
#
#     fairq run --nodes 2 --cpus 2 --script examples/mpi_hello.sh
#
# mpirun finds the host file in its environment, and reaches the other hosts by `fairq exec`.

# One mpirun is enough. The other ranks' hosts stay booked until it ends.
[ "$FAIRQ_RANK" = 0 ] || exit 0

# A booking names no particular cores, so binding would put every job on the first ones.
# shellcheck disable=SC2016
exec mpirun --bind-to none sh -c 'echo "process $OMPI_COMM_WORLD_RANK of $OMPI_COMM_WORLD_SIZE on $FAIRQ_WORKER"'
