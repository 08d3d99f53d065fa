# It needs a static `runyard` beside it: the wheel's, or that of `cargo build-static`.
# That is also the agent that the controller sends to pods, whatever their images hold.
FROM scratch
COPY runyard /runyard
# A binary that is not static fails here, and not in the cluster.
RUN ["/runyard", "--version"]
USER 65532:65532
EXPOSE 8080
ENTRYPOINT ["/runyard"]
CMD ["controller", "--listen=0.0.0.0:8080"]
