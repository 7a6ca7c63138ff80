/* A software virtual function (VF) of Intel's 700 or 800 series, with VFIO above it and its PF's driver behind it.
 *
 * It shares nothing with the driver that it tests, and DPDK's iavf driver runs on it unchanged. Its registers are plain
 * memory, which a thread of its own watches. One lock guards everything. What a real card would punish, it prints.
 *
 * Sources: functions named i40e_, ice_ and iavf_ are in Linux's drivers/net/ethernet/intel. */
#pragma once
#define _GNU_SOURCE
#include <errno.h>
#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../softnic/frames.h"

#define EXPORT __attribute__((visibility("default")))
#define LOAD(pointer) __atomic_load_n(pointer, __ATOMIC_ACQUIRE)
#define STORE(pointer, value) __atomic_store_n(pointer, value, __ATOMIC_RELEASE)
#define LENGTH(array) (sizeof(array) / sizeof(*(array)))
#define EACH_VF(vf) for (struct vf *vf = vfs; vf < vfs + vf_count; vf++)
#define LOCKED __attribute__((cleanup(unlock))) int locked = lock()
#define REGISTER(vf, offset) ((uint32_t *)((vf)->bar + (offset)))

enum { MAX_VFS = 4, MAX_QUEUES = 16, MAX_VECTORS = 17, MAX_MACS = 256, KEY_LEN = 52, TABLE_LEN = 64, LONGEST_FRAME = 9728, BAR_LEN = 0x10000 };
/* iavf_register.h */
enum {
	TX_TAIL = 0x0000, RX_TAIL = 0x2000, VECTOR_1_CONTROL = 0x3800, INTERRUPT_CAUSE = 0x4800, VECTOR_0_CONTROL = 0x5c00, RSTAT = 0x8800,
	ATQ_LOW = 0x7c00, ATQ_HIGH = 0x7800, ATQ_LEN = 0x6800, ATQ_HEAD = 0x6400, ATQ_TAIL = 0x8400,
	ARQ_LOW = 0x6c00, ARQ_HIGH = 0x6000, ARQ_LEN = 0x8000, ARQ_HEAD = 0x7400, ARQ_TAIL = 0x7000,
};

/* A descriptor's place, and the two words that the card has yet to write there. */
struct write_back {
	uint64_t *at, words[2];
};

struct queue {
	uint64_t address;
	unsigned size, head, buffer_len, longest;
	/* -1 if it has none. */
	int vector;
	bool is_enabled;
	struct write_back held[4];
	unsigned held_count;
};

/* All that a reset clears. */
struct settings {
	struct queue rx[MAX_QUEUES], tx[MAX_QUEUES];
	bool is_active, strips, all_stations, all_groups, is_stopped;
	uint32_t features, pending_vectors;
	uint8_t macs[MAX_MACS][6], key[KEY_LEN], table[TABLE_LEN];
	unsigned mac_count, vlan_count;
	bool vlans[4096];
	uint64_t hashed_kinds;
	struct { uint64_t rx_bytes, rx_frames, rx_discards, tx_bytes, tx_frames, tx_errors; } counts;
};

struct vf {
	int index, file, socket, container;
	char wire[IF_NAMESIZE];
	/* NULL unless it is open. */
	uint8_t *bar;
	int interrupts[MAX_VECTORS], request;
	bool is_group_open, is_master, is_link_up;
	struct settings now;
	/* What its host has set, or its PF remembers. */
	bool is_ice, is_trusted, has_fixed_mac;
	uint8_t mac[6];
	unsigned pairs, spare_pairs, port_vlan;
	/* Faults. */
	bool is_cut, is_silent, is_hung, is_removed, spoils_descriptor, loses_message, lacks_flr, is_old;
	uint64_t reset_ends;
	/* With this, it receives so many frames at a time of its own making, and sends to nowhere. */
	unsigned batch;
};

extern struct vf vfs[MAX_VFS];
extern int vf_count;
extern bool is_unviable, has_low_memlock;

/* control.c */
int lock(void);
void unlock(int *);
void configure(void);
uint64_t milliseconds(void);
void complain(const struct vf *, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* vfio.c */
void *reach(struct vf *, uint64_t address, size_t len);
/* admin_queue.c */
void run_admin_queue(struct vf *);
void send_to_vf(struct vf *, uint32_t operation, int32_t status, const void *body, size_t len);
/* pf.c */
void handle_message(struct vf *, uint32_t operation, const uint8_t *body, size_t len);
void announce_link(struct vf *);
void reset(struct vf *, bool is_announced, unsigned lasting_milliseconds);
void finish_reset(struct vf *);
/* receive.c */
void arrive(struct vf *, const uint8_t *frame, unsigned len);
bool generate(struct vf *);
/* send.c */
void run_sends(struct vf *);
/* vectors.c */
void write_back(struct vf *, struct queue *, struct write_back, bool ends_line);
void flush(struct vf *, struct queue *);
void run_vectors(struct vf *);
/* wire.c */
int plug(struct vf *);
void unplug(struct vf *);
void wire_send(struct vf *, const uint8_t *frame, unsigned len);
void move_frames(void);
void pin_device_thread(int cpu);
