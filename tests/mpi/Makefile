# Builds the programs that the tests in this folder run, into target/mpi-tests. They are built
# beforehand because the guest is slow and cannot write to the checkout.
# Usage: make -C tests/mpi [FERRY_MPICH=PREFIX]

ROOT := $(abspath ../..)
FERRY_MPICH ?= $(ROOT)/target/mpich
OUT := $(ROOT)/target/mpi-tests
MPICC := $(FERRY_MPICH)/bin/mpicc
FLAGS := -std=gnu11 -D_GNU_SOURCE -O2 -g -Wall -Wextra -Werror -pthread -I.

find = $(patsubst ./%,%,$(shell find . $(1)))
HEADERS := $(call find,-name '*.h')
PROGRAMS := $(patsubst %.c,$(OUT)/%,$(call find,-name '*.c' ! -name 'preload_*'))
PRELOADS := $(patsubst %.c,$(OUT)/%.so,$(call find,-name 'preload_*.c'))
FOR_OPEN_MPI := $(addprefix $(OUT)/openmpi/programs/,background blocking budget buffered bursts cancel communicators concurrent datatypes dynamic flags \
    layouts lost_peer one_sided outstanding sizes sleeping strided_memory stuck threads vectors wildcards)

.PHONY: all always
all: $(PROGRAMS) $(PRELOADS) $(OUT)/card.so $(FOR_OPEN_MPI)

$(FOR_OPEN_MPI): $(OUT)/openmpi/%: %.c $(HEADERS) Makefile
	@mkdir -p $(@D)
	mpicc.openmpi $(FLAGS) $< -o $@

$(PROGRAMS): $(OUT)/%: %.c $(HEADERS) Makefile $(OUT)/.mpich
	@mkdir -p $(@D)
	$(MPICC) $(FLAGS) $< -o $@ $(LDLIBS)

$(PRELOADS): $(OUT)/%.so: %.c $(HEADERS) Makefile
	@mkdir -p $(@D)
	$(CC) $(FLAGS) -shared -fPIC $< -o $@ -ldl

$(OUT)/card/%: LDLIBS := -libverbs

$(OUT)/card.so: $(wildcard $(ROOT)/ci/card/*)
	$(ROOT)/ci/card/build $@

# Programs remember where their libmpi is, so another MPICH means another build.
$(OUT)/.mpich: always
	@mkdir -p $(@D)
	@echo '$(FERRY_MPICH)' | cmp -s - $@ || echo '$(FERRY_MPICH)' >$@
