# Untested: this image has never been built.
#
#     docker build -t millrace .
#     docker run -p 127.0.0.1:10105:10105 -v millrace:/var/lib/millrace millrace
#
# Docker's default seccomp profile blocks io_uring, and the broker then uses epoll.

FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --locked --release --features vendored-openssl

FROM debian:bookworm-slim
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates && rm -rf /var/lib/apt/lists/* \
    && useradd --system millrace && install -d -o millrace /var/lib/millrace
COPY --from=build /src/target/release/millrace /usr/bin/millrace
USER millrace
ENV MILLRACE_BIND=0.0.0.0 MILLRACE_DATA_DIR=/var/lib/millrace
VOLUME /var/lib/millrace
EXPOSE 10105 10106
ENTRYPOINT ["millrace"]
