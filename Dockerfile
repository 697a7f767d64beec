FROM rust:1.100-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked --package nullgate

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /src/target/release/nullgate /usr/local/bin/
USER nobody
WORKDIR /etc/nullgate
EXPOSE 8080 8081
# Exit code 1 is a degraded origin, which still serves and must not be restarted for it.
HEALTHCHECK CMD nullgate status --json > /dev/null; [ $? -lt 2 ]
ENTRYPOINT ["nullgate"]
CMD ["serve"]
