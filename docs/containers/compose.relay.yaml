# A relay behind nginx with TLS. See README.md.
name: tokenferry-relay

x-tokenferry: &tokenferry
  build:
    context: ../..
    dockerfile: docs/containers/Containerfile
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  # Writes nginx's site, and exits.
  site:
    <<: *tokenferry
    entrypoint: [sh, -c, 'tokenferry deploy nginx "$$@" > /shared/tokenferry.conf', sh]
    command:
      - --domain=${DOMAIN:?set DOMAIN to the public name of the relay}
      - --upstream=unix:/shared/relay.sock
      - --listen=0.0.0.0
      - --cert=/certs/fullchain.pem
      - --cert-key=/certs/privkey.pem
      - --access-log=/dev/stdout
    volumes: ["shared:/shared"]
    healthcheck: {disable: true}

  nginx:
    image: docker.io/library/nginx:stable
    depends_on:
      site: {condition: service_completed_successfully}
    ports: ["80:80", "443:443"]
    volumes:
      - ./nginx.conf:/etc/nginx/nginx.conf:ro
      - ${CERTS:?set CERTS to the folder with fullchain.pem and privkey.pem}:/certs:ro
      - shared:/shared
    restart: unless-stopped

  relay:
    <<: *tokenferry
    # So it stops before nginx does, and its last answers still reach their clients.
    depends_on: [nginx]
    # The group is that of nginx's user, which may then connect to the socket.
    user: "1984:101"
    environment:
      # A socket keeps its place when the container is replaced. An address may not.
      TOKENFERRY_BIND: unix:/shared/relay.sock
      TOKENFERRY_TRUSTED_PROXIES: unix
      TOKENFERRY_PUBLIC_URL: https://${DOMAIN}
    volumes: ["data:/data", "shared:/shared"]
    stop_grace_period: 90s  # 30 s more than drain_timeout
    restart: unless-stopped

volumes:
  data:
  shared:
