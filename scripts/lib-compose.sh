# shellcheck shell=sh
# Shared by the scripts that try the compose files. They set COMPOSE_PROJECT_NAME first.
# On a machine that can't pull images, first run: eval "$(scripts/stand-in-images)"
# FAIRQ_BINARY names a fairq that is built already, to put into the images.
. scripts/lib.sh

# The caller's .env must not open the trial to the network.
export COMPOSE_ENV_FILES=/dev/null FAIRQ_LISTEN=127.0.0.1 FAIRQ_PROFILE="${FAIRQ_PROFILE:-dev}"
export FAIRQ_PORT=25673 FAIRQ_TLS_PORT=25674 FAIRQ_TLS_PORT_2=25675 FAIRQ_TLS_PORT_3=25676
export FAIRQ_HTTP_PORT=25677 FAIRQ_HTTP_PORT_2=25678
work=$(mktemp -d)

compose() {
    if docker compose version >/dev/null 2>&1; then docker compose "$@"; else docker-compose "$@"; fi
}

admin() { compose exec -T scheduler fairq "$@"; }

# Compose's own builder needs buildx, which not every engine has.
build_images() {
    context=.
    if [ -n "${FAIRQ_BINARY:-}" ]; then
        context=$work/image
        mkdir -p "$context"
        cp "$FAIRQ_BINARY" "$context/fairq"
        cp /etc/ssl/certs/ca-certificates.crt "$context"
        sed -e '/ AS build$/,/^$/d' -e 's|--from=build /etc/ssl/certs/||' -e 's|--from=build /out/bin/||' Dockerfile >"$context/Dockerfile"
    fi
    for image in worker:worker scheduler:scheduler scheduler:scheduler-2 scheduler:setup; do
        docker build --quiet --target "${image%:*}" --tag "$COMPOSE_PROJECT_NAME-${image#*:}" \
            --build-arg "PROFILE=$FAIRQ_PROFILE" \
            ${FAIRQ_RUST_IMAGE:+--build-arg "RUST_IMAGE=$FAIRQ_RUST_IMAGE"} \
            ${FAIRQ_WORKER_BASE:+--build-arg "WORKER_BASE=$FAIRQ_WORKER_BASE"} \
            ${FAIRQ_BASE_IMAGE:+--build-arg "BASE_IMAGE=$FAIRQ_BASE_IMAGE"} "$context"
    done
}

up() { compose --progress quiet up --no-build --wait --wait-timeout 400 "$@"; }

clean_up() {
    [ $? -eq 0 ] || compose logs --tail "${LOG_LINES:-30}"
    compose --progress quiet down --volumes --timeout 1
    rm -rf "$work"
}

expect() {
    [ "$2" = "$3" ] || fail "$1: expected '$3', and got '$2'"
    say "ok: $1"
}

# eventually WHAT WANTED COMMAND...
eventually() {
    what=$1 wanted=$2 deadline=$(($(date +%s) + 120))
    shift 2
    until seen=$("$@" 2>&1) && [ "$seen" = "$wanted" ] || [ "$(date +%s)" -gt "$deadline" ]; do sleep 0.5; done
    expect "$what" "$seen" "$wanted"
}

# The cores that each ready worker offers, on one line.
offers() {
    admin --json workers |
        python3 -c 'import json, sys; print(*(round(w["cpus"]) for w in json.load(sys.stdin)["workers"] if w["state"] == "ready"))'
}
