# A farm on one host: see docs/compose.md. The tests in tests/farm run what this file says.
name: cukiln

x-service: &service
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-cukiln: &cukiln
  <<: *service
  build:
    context: .
    # From .env, so that every build has them. One that is not set there keeps its default.
    args: [CUDA_TILE_VERSION, CUDA_TOOLKIT_VERSION, MORE_TILEIRAS, TRITON_VERSIONS]
  user: "10001:10001"
  read_only: true
  tmpfs: [/tmp]
  init: true # reaps the children of killed jobs
  stop_grace_period: 45s # longer than the 30 s drain and the 10 s to close

x-redis-urls: &redis-urls
  CUKILN_REDIS_CACHE_URL: redis://:${CACHE_PASSWORD:?see docs/compose.md}@cache:6379
  CUKILN_REDIS_QUEUE_URL: redis://:${QUEUE_PASSWORD:?see docs/compose.md}@queue:6379

x-often: &often
  interval: 5s
  timeout: 5s
  retries: 3
  start_period: 60s

x-valkey: &valkey
  <<: *service
  image: valkey/valkey:9
  user: valkey
  networks: [jobs]
  healthcheck:
    <<: *often
    test: [CMD-SHELL, "valkey-cli -p 6379 ping | grep -q PONG"]

x-worker: &worker
  <<: *cukiln
  # One image for both kinds, since `docker compose build` passes over a service with a profile.
  image: ${COMPOSE_PROJECT_NAME:-cukiln}-worker
  pull_policy: never
  command: [cukiln, worker]
  environment:
    <<: *redis-urls
    CUKILN_SLOTS: ${WORKER_SLOTS:-2}
  networks: [jobs]
  depends_on:
    cache: { condition: service_healthy }
    queue: { condition: service_healthy }
  healthcheck:
    <<: *often
    # A worker has no port. It is well while its heartbeat is in the queue's Redis.
    test:
      - CMD
      - python
      - -c
      - |
        import os, socket, redis
        from cukiln_core.jobs import WORKERS_HASH
        names = redis.from_url(os.environ["CUKILN_REDIS_QUEUE_URL"]).hkeys(WORKERS_HASH)
        assert any(name.decode().startswith(socket.gethostname()) for name in names)

services:
  server:
    <<: *cukiln
    command: [cukiln, serve, --workers, "0"]
    environment:
      <<: *redis-urls
      CUKILN_DATABASE_URL: postgresql://cukiln:${POSTGRES_PASSWORD:?see docs/compose.md}@postgres:5432/cukiln
      CUKILN_HOST: 0.0.0.0
      CUKILN_PORT: "8470"
      CUKILN_REQUIRE_TOKENS: "1"
      CUKILN_STORE_URL: /var/lib/cukiln
      CUKILN_STORE_GB: ${STORE_GB:-20}
    volumes: ["store:/var/lib/cukiln"]
    ports: ["${PUBLISH_AT:-127.0.0.1:8470}:8470"]
    networks: [default, jobs, sql]
    depends_on:
      cache: { condition: service_healthy }
      queue: { condition: service_healthy }
      postgres: { condition: service_healthy }
    healthcheck:
      <<: *often
      test:
        - CMD
        - python
        - -c
        - |
          import http.client, os
          server = http.client.HTTPConnection("127.0.0.1", int(os.environ["CUKILN_PORT"]))
          server.request("GET", "/healthz")
          assert server.getresponse().status == 200

  worker:
    <<: *worker
    deploy:
      replicas: ${WORKER_REPLICAS:-2}

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

  cache:
    <<: *valkey
    # A full disk must cost only the snapshot, and not every write.
    command: >-
      valkey-server --port 6379 --dir /data --save "60 1" --rdbcompression no
      --stop-writes-on-bgsave-error no --shutdown-on-sigterm force
      --maxmemory ${CACHE_MB:-1024}mb --maxmemory-policy allkeys-lru
      --requirepass "${CACHE_PASSWORD:?see docs/compose.md}"
    environment:
      REDISCLI_AUTH: ${CACHE_PASSWORD:?see docs/compose.md}
    volumes: ["cache:/data"]

  queue:
    <<: *valkey
    # Never saved: a server submits a lost job again. Finished entries travel as messages.
    command: >-
      valkey-server --port 6379 --save "" --maxmemory-policy noeviction
      --client-output-buffer-limit "pubsub 256mb 0 0"
      --requirepass "${QUEUE_PASSWORD:?see docs/compose.md}"
    environment:
      REDISCLI_AUTH: ${QUEUE_PASSWORD:?see docs/compose.md}

  postgres:
    <<: *service
    image: postgres:18
    user: postgres
    command: [postgres]
    environment:
      POSTGRES_USER: cukiln
      POSTGRES_DB: cukiln
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?see docs/compose.md}
    volumes: ["postgres:/var/lib/postgresql"]
    networks: [sql]
    healthcheck:
      <<: *often
      # Over TCP, which the image's first, temporary server does not listen on.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, cukiln]

# Workers run clients' code, so they can reach neither SQL nor the outside.
networks:
  jobs: { internal: true }
  sql: { internal: true }

volumes:
  cache:
  postgres:
  store:
