# One image for the server, the workers and `cukiln token`.
FROM python:3.12-slim

# Without libseccomp a job's system calls are not filtered.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libseccomp2 \
    && rm -rf /var/lib/apt/lists/*

# The compilers are pinned, since a rebuild with newer ones would leave every entry unused.
ARG CUDA_TILE_VERSION=1.9.0
ARG CUDA_TOOLKIT_VERSION=13.5.0
# More versions of tileiras for the workers to offer, such as "13.3.36 13.4.92".
ARG MORE_TILEIRAS=""
# Releases of Triton for them to offer, such as "3.6.0 3.9.0".
ARG TRITON_VERSIONS=""

COPY . /src
RUN pip install --no-cache-dir "/src[all]" \
        "cuda-tile==${CUDA_TILE_VERSION}" "cuda-toolkit==${CUDA_TOOLKIT_VERSION}" \
    && useradd --uid 10001 --user-group --create-home cukiln \
    && install --directory --owner cukiln --group cukiln /var/lib/cukiln

USER 10001:10001
WORKDIR /home/cukiln
RUN for version in ${MORE_TILEIRAS}; do cukiln toolchain add "$version" || exit; done
RUN for version in ${TRITON_VERSIONS}; do cukiln toolchain add "triton==$version" || exit; done
EXPOSE 8470
CMD ["cukiln", "--help"]
