# A cluster on one Docker host:
#
#   docker compose up --detach --scale worker=3
#   docker compose exec scheduler fairq run -- hostname
#
# docs/compose.md lists the variables.
name: fairq

x-fairq: &fairq
  image: ${FAIRQ_IMAGE:-fairq}
  pull_policy: never
  build:
    context: .
    args:
      RUST_IMAGE: ${FAIRQ_RUST_IMAGE:-rust:1.95-bookworm}
      BASE_IMAGE: ${FAIRQ_BASE_IMAGE:-debian:bookworm-slim}
      PROFILE: ${FAIRQ_PROFILE:-release}
  init: true
  restart: unless-stopped

x-amqp: &amqp amqp://fairq:${FAIRQ_PASSWORD:-fairq}@rabbitmq

x-health: &health
  interval: 5s
  timeout: 10s
  retries: 3
  start_period: 2m

services:
  rabbitmq:
    image: ${FAIRQ_RABBITMQ_IMAGE:-rabbitmq:4}
    # Its data is stored under the host's name.
    hostname: rabbitmq
    restart: unless-stopped
    stop_grace_period: 30s
    environment:
      RABBITMQ_DEFAULT_USER: fairq
      RABBITMQ_DEFAULT_PASS: ${FAIRQ_PASSWORD:-fairq}
    ports:
      - 127.0.0.1:${FAIRQ_PORT:-5672}:5672
    volumes:
      - rabbitmq:/var/lib/rabbitmq
      - ./deploy/rabbitmq.conf:/etc/rabbitmq/conf.d/20-fairq.conf:ro
    networks: [default]
    healthcheck:
      <<: *health
      # It listens only once it has started. rabbitmq-diagnostics would start Erlang each time.
      test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/5672"]

  redis:
    image: ${FAIRQ_REDIS_IMAGE:-redis:8}
    command: [redis-server, /etc/fairq/redis.conf]
    restart: unless-stopped
    volumes:
      - redis:/data
      - ./deploy/redis.conf:/etc/fairq/redis.conf:ro
    # Only the scheduler shares this network, so tasks can't reach Redis.
    networks: [state]
    healthcheck:
      <<: *health
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]

  scheduler:
    <<: *fairq
    command: scheduler --config /etc/fairq/cluster.toml
    environment:
      FAIRQ_AMQP: *amqp
      FAIRQ_REDIS: redis://redis
    volumes:
      - ./deploy/cluster.toml:/etc/fairq/cluster.toml:ro
    networks: [default, state]
    depends_on:
      rabbitmq: { condition: service_healthy }
      redis: { condition: service_healthy }
    healthcheck:
      <<: *health
      test: [CMD, fairq, summary]

  worker:
    <<: *fairq
    # A worker drains on SIGTERM. Tasks that outlast this run again elsewhere.
    stop_grace_period: 1m
    image: ${FAIRQ_IMAGE:-fairq}-worker
    command: worker ${FAIRQ_WORKER_FLAGS:-}
    environment:
      FAIRQ_AMQP: *amqp
    volumes:
      # It has no name, so each replica gets its own.
      - /var/lib/fairq
    networks: [default]
    depends_on:
      scheduler: { condition: service_healthy }
    healthcheck:
      <<: *health
      test: [CMD-SHELL, 'fairq workers | grep -Eq "^$$HOSTNAME +(ready|drain)"']

networks:
  state:
    internal: true

volumes:
  rabbitmq:
  redis:
