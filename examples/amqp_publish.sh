#!/bin/sh
# Runs a GPU job with nothing but amqp-tools, prints the answer, and exits with the job's code.
#
#   FAIRQ_AMQP=amqp://USER:PASSWORD@HOST examples/amqp_publish.sh
#
# The answer has the end of the output. Where none is wanted, the amqp-publish line is enough.
#
# amqp-publish can't set user_id, so a cluster that requires identity refuses it. The job then goes to the
# HTTP API with the same account. DASHBOARD is that one's URL, if not as the scheduler gives it.
set -eu
namespace=${FAIRQ_NAMESPACE:-fairq}
# shellcheck disable=SC2016 # The task expands these.
job=${1:-'{"command": "echo $FAIRQ_WORKER has card $FAIRQ_GPU_UUIDS", "gpus": 1, "reply": "finished"}'}

# The queue is there before the job is sent, so that the answer can wait in it.
queue=$(amqp-declare-queue --url "$FAIRQ_AMQP" --durable --queue "$namespace.reply.$(date +%s%N).$$")
trap 'amqp-delete-queue --url "$FAIRQ_AMQP" --queue "$queue" >/dev/null' EXIT

send() {
    amqp-publish --url "$FAIRQ_AMQP" -e "$namespace" -r "$1" -p --reply-to "$queue" -b "$2"
    amqp-consume --url "$FAIRQ_AMQP" --queue "$queue" --count 1 cat
}

answer=$(send submit "$job")
case $answer in
'{"ok":false,"error":{"code":"unauthenticated"'*)
    url=${DASHBOARD:-$(send request '{"op": "ping"}' | sed 's/.*"http":"\([^"]*\)".*/\1/')}
    account=${FAIRQ_AMQP#*://}
    # The password goes by stdin, where other people can't see it.
    answer=$(printf 'url = "%s://%s@%s/api/v1/jobs"' "${url%%://*}" "${account%@*}" "${url#*://}" |
        curl --silent --show-error --config - --header 'Content-Type: application/json' --data-binary "$job")
    ;;
esac
printf '%s\n' "$answer"
code=$(printf '%s' "$answer" | grep -Eo '"exit_code":[0-9]+' | head -n 1 | cut -d: -f2)
exit "${code:-1}"
