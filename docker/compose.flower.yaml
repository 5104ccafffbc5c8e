# The same federation on a SuperLink and four SuperNodes, with TLS. See docs/deployment.md.
#
#   docker compose -f compose.flower.yaml up --build
#
# Whoever reaches the SuperLink's port can run code at every site, so it is not published.
name: bayesfed-flower

x-daemon: &daemon
  extends: {file: compose.base.yaml, service: party}
  restart: unless-stopped
  depends_on:
    data: {condition: service_completed_successfully}
    certs: {condition: service_completed_successfully}
  healthcheck:  # Listening on port 8000, which is 1F40 in hexadecimal.
    test: [CMD, grep, -qsE, ":1F40 0+:0000 0A ", /proc/net/tcp, /proc/net/tcp6]
    interval: 5s
    start_period: 2m

x-site: &site
  <<: *daemon
  command:
    - sh
    - -c
    - >-
      exec flower-supernode --superlink superlink:8000 --root-certificates /srv/ca/ca.crt
      --host 127.0.0.1 --port 8000
      --node-config "name='$$SITE' state='/srv/state' data.path='/srv/data/table.csv'"

services:
  data:
    extends: {file: compose.base.yaml, service: data}

  certs:
    extends: {file: compose.base.yaml, service: setup}
    command:
      - sh
      - -c
      - >-
        bayesfed certs init /srv/certs --host superlink --host 127.0.0.1
        && cp /srv/certs/server/ca.crt /srv/ca/
        && chown -R "$$OWNER" /srv/certs /srv/ca && chown "$$OWNER" /srv/out /srv/state/*
    volumes:
      - authority:/srv/certs
      - server-tls:/srv/certs/server
      - ca:/srv/ca
      - north-state:/srv/state/north
      - south-state:/srv/state/south
      - east-state:/srv/state/east
      - west-state:/srv/state/west
      - ./results:/srv/out

  superlink:
    <<: *daemon
    command:
      - flower-superlink
      - --host=0.0.0.0
      - --port=8000
      - --ssl-ca-certfile=/srv/tls/ca.crt
      - --ssl-certfile=/srv/tls/server.crt
      - --ssl-keyfile=/srv/tls/server.key
    volumes:
      - ./federation.toml:/srv/federation.toml:ro
      - server-tls:/srv/tls:ro
      - ./results:/srv/out

  # Submits the run, and again with a resume if it stops. `flwr run` exits with 0 either way.
  run:
    extends: {file: compose.base.yaml, service: party}
    restart: on-failure:20
    depends_on:
      superlink: {condition: service_healthy}
    command:
      - sh
      - -c
      - >-
        mkdir -p ~/.flwr && cp /srv/connection.toml ~/.flwr/config.toml
        && flwr run /srv/app --stream
        -c "config='/srv/federation.toml' out='/srv/out' resume=true"
        && test -f /srv/out/summary.json
    volumes:
      - ./connection.toml:/srv/connection.toml:ro
      - ../pyproject.toml:/srv/app/pyproject.toml:ro
      - ../LICENSE:/srv/app/LICENSE:ro
      - ca:/srv/ca:ro
      - ./results:/srv/out:ro

  north:
    <<: *site
    environment: {SITE: north}
    volumes:
      - ./data/north:/srv/data:ro
      - ca:/srv/ca:ro
      - north-state:/srv/state

  south:
    <<: *site
    environment: {SITE: south}
    volumes:
      - ./data/south:/srv/data:ro
      - ca:/srv/ca:ro
      - south-state:/srv/state

  east:
    <<: *site
    environment: {SITE: east}
    volumes:
      - ./data/east:/srv/data:ro
      - ca:/srv/ca:ro
      - east-state:/srv/state

  west:
    <<: *site
    environment: {SITE: west}
    volumes:
      - ./data/west:/srv/data:ro
      - ca:/srv/ca:ro
      - west-state:/srv/state

volumes:
  authority:
  server-tls:
  ca:
  north-state:
  south-state:
  east-state:
  west-state:
