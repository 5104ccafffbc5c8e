# A server and four sites on the gRPC engine, with mutual TLS. See docs/deployment.md.
#
#   docker compose up --build
name: bayesfed

x-party: &party
  extends: {file: compose.base.yaml, service: party}
  # A finished party exits with 0 and stays down. The limit ends the retries of a mistake.
  restart: on-failure:20
  depends_on:
    data: {condition: service_completed_successfully}
    certs: {condition: service_completed_successfully}

x-site: &site
  <<: *party
  command:
    - sh
    - -c
    - >-
      exec bayesfed client data.path=/srv/data/table.csv
      tls.ca=/srv/tls/ca.crt tls.cert=/srv/tls/site.crt tls.key=/srv/tls/site.key
      --server server:9092 --name "$$SITE" --state /srv/state --resume
  healthcheck:  # Connected to port 9092, which is 2384 in hexadecimal.
    test: [CMD, grep, -qsE, ":2384 01 ", /proc/net/tcp, /proc/net/tcp6]
    interval: 10s
    start_period: 2m

services:
  data:
    extends: {file: compose.base.yaml, service: data}

  certs:
    extends: {file: compose.base.yaml, service: setup}
    command:
      - sh
      - -c
      - >-
        bayesfed certs init /srv/certs --host server --host "${BAYESFED_HOST:-server}"
        --site north --site south --site east --site west
        && chown -R "$$OWNER" /srv/certs && chown "$$OWNER" /srv/out /srv/state/*
    volumes:
      - authority:/srv/certs
      - server-tls:/srv/certs/server
      - north-tls:/srv/certs/sites/north
      - south-tls:/srv/certs/sites/south
      - east-tls:/srv/certs/sites/east
      - west-tls:/srv/certs/sites/west
      - north-state:/srv/state/north
      - south-state:/srv/state/south
      - east-state:/srv/state/east
      - west-state:/srv/state/west
      - ./results:/srv/out

  server:
    <<: *party
    command:
      - bayesfed
      - server
      - /srv/federation.toml
      - tls.ca=/srv/tls/ca.crt
      - tls.cert=/srv/tls/server.crt
      - tls.key=/srv/tls/server.key
      - --listen=0.0.0.0:9092
      - --out=/srv/out
      - --resume
    healthcheck:  # Listening on port 9092.
      test: [CMD, grep, -qsE, ":2384 0+:0000 0A ", /proc/net/tcp, /proc/net/tcp6]
      interval: 10s
      start_period: 2m
    volumes:
      - ./federation.toml:/srv/federation.toml:ro
      - server-tls:/srv/tls:ro
      - ./results:/srv/out

  north:
    <<: *site
    environment: {SITE: north}
    volumes:
      - ./data/north:/srv/data:ro
      - north-tls:/srv/tls:ro
      - north-state:/srv/state

  south:
    <<: *site
    environment: {SITE: south}
    volumes:
      - ./data/south:/srv/data:ro
      - south-tls:/srv/tls:ro
      - south-state:/srv/state

  east:
    <<: *site
    environment: {SITE: east}
    volumes:
      - ./data/east:/srv/data:ro
      - east-tls:/srv/tls:ro
      - east-state:/srv/state

  west:
    <<: *site
    environment: {SITE: west}
    volumes:
      - ./data/west:/srv/data:ro
      - west-tls:/srv/tls:ro
      - west-state:/srv/state

volumes:
  authority:
  server-tls:
  north-tls:
  north-state:
  south-tls:
  south-state:
  east-tls:
  east-state:
  west-tls:
  west-state:
