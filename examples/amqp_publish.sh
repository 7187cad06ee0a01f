#!/bin/sh
# Runs a GPU job with nothing but amqp-tools, prints the answer, and exits with the job's code.
#
#   FAIRQ_AMQP=amqp://USER:PASSWORD@HOST examples/amqp_publish.sh
#
# The answer has the end of the output. Where none is wanted, the amqp-publish line is enough.
set -eu
namespace=${FAIRQ_NAMESPACE:-fairq}
# shellcheck disable=SC2016 # The task expands these.
job=${1:-'{"command": "echo $FAIRQ_WORKER has card $FAIRQ_GPU_UUIDS", "gpus": 1, "reply": "finished"}'}

# The queue is there before the job is sent, so that the answer can wait in it.
queue=$(amqp-declare-queue --url "$FAIRQ_AMQP" --durable --queue "$namespace.reply.$(date +%s%N).$$")
trap 'amqp-delete-queue --url "$FAIRQ_AMQP" --queue "$queue" >/dev/null' EXIT

amqp-publish --url "$FAIRQ_AMQP" -e "$namespace" -r submit -p --reply-to "$queue" -b "$job"

answer=$(amqp-consume --url "$FAIRQ_AMQP" --queue "$queue" --count 1 cat)
printf '%s\n' "$answer"
code=$(printf '%s' "$answer" | grep -Eo '"exit_code":[0-9]+' | head -n 1 | cut -d: -f2)
exit "${code:-1}"
