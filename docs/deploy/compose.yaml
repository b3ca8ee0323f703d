# An example that the project's tests do not run. See ../deployment.md.
#
# Put a toolcrib.toml beside it, and set the three variables below in a file .env there. Then:
#
#   docker compose up -d && docker compose logs web    # the first run prints a login
#   docker compose exec web toolcrib agent key NAME
#
# That .env does not reach the containers. Name each variable that toolcrib.toml uses under `environment` too.

x-toolcrib: &toolcrib
  build: {context: ../.., dockerfile: docs/deploy/Dockerfile}
  init: true
  restart: unless-stopped
  stop_grace_period: 90s  # longer than the longest deadline of a write
  ulimits: {nofile: 65536}
  environment:
    TOOLCRIB_PUBLIC_URL: ${TOOLCRIB_PUBLIC_URL:?the https address of your reverse proxy}
    TOOLCRIB_SECRET_KEY: ${TOOLCRIB_SECRET_KEY:?50 or more random characters}
    TOOLCRIB_DATABASE_URL: postgres://toolcrib@postgres/toolcrib
    TOOLCRIB_BROKER_URL: redis://redis/0
    PGPASSWORD: &password ${POSTGRES_PASSWORD:?a password for the database}
    # The port is published on loopback alone, for the proxy, which must replace X-Forwarded-For and not add to it.
    FORWARDED_ALLOW_IPS: "*"
  volumes:
    - home:/var/lib/toolcrib
    - ./toolcrib.toml:/etc/toolcrib/toolcrib.toml:ro
  depends_on:
    postgres: {condition: service_healthy}
    redis: {condition: service_started}

services:
  web:
    <<: *toolcrib
    command: [serve, --host, 0.0.0.0, --workers, "2", --config, /etc/toolcrib/toolcrib.toml]
    ports: ["127.0.0.1:8000:8000"]

  worker:
    <<: *toolcrib
    command: [worker]

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: toolcrib
      POSTGRES_PASSWORD: *password
    volumes: ["database:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, toolcrib]
      interval: 2s
      retries: 30

  redis:
    image: redis:7
    restart: unless-stopped
    command: [redis-server, --save, ""]

volumes:
  home:
  database:
