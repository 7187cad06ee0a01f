# One image for the scheduler, the workers and the command line.
ARG RUST_IMAGE=rust:1.95-bookworm
ARG BASE_IMAGE=debian:bookworm-slim

FROM ${RUST_IMAGE} AS build
# `dev` builds faster, and runs slower.
ARG PROFILE=release
WORKDIR /src
COPY . .
RUN CARGO_INCREMENTAL=0 cargo install --locked --path . --profile "${PROFILE}" --root /out && rm -rf target

FROM ${BASE_IMAGE}
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /out/bin/fairq /usr/local/bin/
RUN useradd --system --user-group --create-home --home-dir /var/lib/fairq fairq
USER fairq
WORKDIR /var/lib/fairq
ENTRYPOINT ["fairq"]
