# From the repository's root:
#   docker build -f deploy/controller/Dockerfile -t example.org/team/runyard:1 .
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build-static

# The binary is static. It is also the agent that the controller sends to pods, whatever their images hold.
FROM scratch
COPY --from=build /src/target/release/runyard /runyard
USER 65532:65532
EXPOSE 8080
ENTRYPOINT ["/runyard"]
CMD ["controller", "--listen=0.0.0.0:8080"]
