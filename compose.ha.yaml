# compose.yaml in which any one container may fail: three RabbitMQ nodes, Redis with a replica and
# three Sentinels, two schedulers, and their files in S3. It needs Compose 2.24.4 or later. See
# docs/operations.md.
#
#   docker compose -f compose.ha.yaml up --detach
#   docker compose -f compose.ha.yaml exec scheduler fairq doctor
name: fairq-ha

x-rabbitmq: &rabbitmq
  extends: { file: compose.yaml, service: rabbitmq }

x-cluster-conf: &cluster-conf ./deploy/ha/rabbitmq.conf:/etc/rabbitmq/conf.d/40-cluster.conf:ro
x-advanced-conf: &advanced-conf ./deploy/ha/advanced.config:/etc/rabbitmq/advanced.config:ro

# Sentinel stalls on a name that doesn't resolve, as that of a stopped container doesn't. So Redis
# and its Sentinels have fixed addresses.
x-redis: &redis
  extends: { file: compose.yaml, service: redis }
  entrypoint: [sh, /ha/start-redis.sh]
  environment:
    FIRST_PRIMARY: ${FAIRQ_STATE_NET:-172.30.247}.11

x-ha-files: &ha-files ./deploy/ha:/ha:ro

x-sentinel: &sentinel
  <<: *redis
  command: sentinel
  healthcheck:
    test: [CMD-SHELL, redis-cli -p 26379 ping | grep -q NOAUTH]

services:
  setup:
    extends: { file: compose.yaml, service: setup }
    command:
      - setup
      - /secrets
      - --address=${FAIRQ_ADDRESS:-localhost}:${FAIRQ_TLS_PORT:-5671}
      - --address=${FAIRQ_ADDRESS:-localhost}:${FAIRQ_TLS_PORT_2:-5681}
      - --address=${FAIRQ_ADDRESS:-localhost}:${FAIRQ_TLS_PORT_3:-5691}
      - --broker=rabbitmq-1,rabbitmq-2,rabbitmq-3
      - --redis=redis+sentinel://${FAIRQ_STATE_NET:-172.30.247}.21,${FAIRQ_STATE_NET:-172.30.247}.22,${FAIRQ_STATE_NET:-172.30.247}.23/fairq
      - --files=${FAIRQ_S3:-s3://fairq:no-secret@fairq?endpoint=http://s3:8333}

  rabbitmq-1:
    <<: *rabbitmq
    hostname: rabbitmq-1
    ports: !override ["${FAIRQ_LISTEN:-127.0.0.1}:${FAIRQ_TLS_PORT:-5671}:5671"]
    volumes: [rabbitmq-1:/var/lib/rabbitmq, *cluster-conf, *advanced-conf]
  rabbitmq-2:
    <<: *rabbitmq
    hostname: rabbitmq-2
    ports: !override ["${FAIRQ_LISTEN:-127.0.0.1}:${FAIRQ_TLS_PORT_2:-5681}:5671"]
    volumes: [rabbitmq-2:/var/lib/rabbitmq, *cluster-conf, *advanced-conf]
  rabbitmq-3:
    <<: *rabbitmq
    hostname: rabbitmq-3
    ports: !override ["${FAIRQ_LISTEN:-127.0.0.1}:${FAIRQ_TLS_PORT_3:-5691}:5671"]
    volumes: [rabbitmq-3:/var/lib/rabbitmq, *cluster-conf, *advanced-conf]

  redis-1:
    <<: *redis
    command: primary
    volumes: [redis-1:/data, *ha-files]
    networks: { state: { ipv4_address: "${FAIRQ_STATE_NET:-172.30.247}.11" } }
  redis-2:
    <<: *redis
    command: replica
    volumes: [redis-2:/data, *ha-files]
    networks: { state: { ipv4_address: "${FAIRQ_STATE_NET:-172.30.247}.12" } }

  sentinel-1:
    <<: *sentinel
    volumes: [sentinel-1:/data, *ha-files]
    networks: { state: { ipv4_address: "${FAIRQ_STATE_NET:-172.30.247}.21" } }
  sentinel-2:
    <<: *sentinel
    volumes: [sentinel-2:/data, *ha-files]
    networks: { state: { ipv4_address: "${FAIRQ_STATE_NET:-172.30.247}.22" } }
  sentinel-3:
    <<: *sentinel
    volumes: [sentinel-3:/data, *ha-files]
    networks: { state: { ipv4_address: "${FAIRQ_STATE_NET:-172.30.247}.23" } }

  # One node, so transfers wait while it is down. FAIRQ_S3 names a replicated store in its place.
  s3:
    image: ${FAIRQ_S3_IMAGE:-chrislusf/seaweedfs:4.18}
    restart: unless-stopped
    logging: { driver: local }
    entrypoint: [weed]
    # Only its S3 port is open, on a network that tasks can't reach. The key guards nothing, but it makes no bucket
    # for a caller without one.
    environment: { AWS_ACCESS_KEY_ID: fairq, AWS_SECRET_ACCESS_KEY: no-secret }
    command: >-
      server -dir=/data -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false
      -master.volumeSizeLimitMB=1024 -volume.max=0 -s3 -s3.ip.bind=0.0.0.0 -s3.port.iceberg=0
    volumes: [s3:/data]
    networks: [state]

  scheduler:
    extends: { file: compose.yaml, service: scheduler }
    # A quorum queue gets a member on each node that is up when it is first declared.
    depends_on: !override
      rabbitmq-1: { condition: service_healthy }
      rabbitmq-2: { condition: service_healthy }
      rabbitmq-3: { condition: service_healthy }
      redis-1: { condition: service_healthy }
      redis-2: { condition: service_healthy }
      sentinel-1: { condition: service_healthy }
      sentinel-2: { condition: service_healthy }
      sentinel-3: { condition: service_healthy }
      s3: { condition: service_started }
  scheduler-2:
    extends: { service: scheduler }
    ports: !override ["127.0.0.1:${FAIRQ_HTTP_PORT_2:-7471}:7470"]

  worker:
    extends: { file: compose.yaml, service: worker }

networks:
  state:
    internal: true
    ipam:
      config:
        - subnet: ${FAIRQ_STATE_NET:-172.30.247}.0/24
          ip_range: ${FAIRQ_STATE_NET:-172.30.247}.128/25

volumes:
  rabbitmq-1:
  rabbitmq-2:
  rabbitmq-3:
  redis-1:
  redis-2:
  sentinel-1:
  sentinel-2:
  sentinel-3:
  s3:
  files:
  workers:
  work:
  secrets:
  secrets-rabbitmq:
  secrets-redis:
  secrets-scheduler:
  secrets-worker:
