# What the services of compose.yaml and compose.flower.yaml have in common. Not for use alone.
services:
  party:
    image: bayesfed
    pull_policy: never  # The `data` service builds it.
    user: ${BAYESFED_USER:-1000:1000}
    init: true
    read_only: true
    tmpfs: ["/tmp:exec"]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

  # Docker makes volumes and folders for root, so these run once as root, with no network.
  setup:
    image: bayesfed
    pull_policy: never
    user: "0:0"
    network_mode: none
    environment:
      OWNER: ${BAYESFED_USER:-1000:1000}

  data:
    extends: setup
    build:
      context: ..
      dockerfile: docker/Dockerfile
    command: [python, /srv/demo_data.py, /srv/data]
    volumes:
      - ./demo_data.py:/srv/demo_data.py:ro
      - ./data/north:/srv/data/north
      - ./data/south:/srv/data/south
      - ./data/east:/srv/data/east
      - ./data/west:/srv/data/west
