/* DPDK's side of the `flows` benchmark; lookup/benches/flows.rs is ours, and says what both print.
 * Usage: flows EAL_OPTIONS -- FLOWS KEY_BYTES ENTRIES */
#include <inttypes.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>

#include <rte_cycles.h>
#include <rte_eal.h>
#include <rte_hash.h>
#include <rte_hash_crc.h>
#include <rte_malloc.h>

enum { BURST = 32, BATCH = 512, BATCHES = 40000 };

/* A key of 16 bytes ends before `rest`, which is where IPv6's addresses would need room. */
struct key {
	uint32_t source, destination;
	uint16_t source_port, destination_port;
	uint32_t protocol;
	uint64_t rest[3];
};

static struct key flow(uint32_t number)
{
	uint64_t bits = (number + UINT64_C(1)) * 0x9e3779b97f4a7c15;

	return (struct key){htonl(number * 2654435761u), htonl(bits >> 32), htons(bits >> 16), htons(bits), IPPROTO_UDP, {0}};
}

/* An instruction for each word, where rte_hash_crc would loop over the length. */
static uint32_t crc(const void *key, uint32_t len, uint32_t seed)
{
	uint64_t words[5];

	__builtin_memcpy(words, key, 16);
	seed = rte_hash_crc_8byte(words[1], rte_hash_crc_8byte(words[0], seed));
	if (len == 16)
		return seed;
	__builtin_memcpy(words, key, 40);
	return rte_hash_crc_8byte(words[4], rte_hash_crc_8byte(words[3], rte_hash_crc_8byte(words[2], seed)));
}

static size_t allocated(void)
{
	struct rte_malloc_socket_stats heap;

	rte_malloc_get_socket_stats(rte_socket_id(), &heap);
	return heap.heap_allocsz_bytes;
}

static double seconds(uint64_t cycles)
{
	return (double)cycles / rte_get_tsc_hz();
}

int main(int argc, char **argv)
{
	static struct key keys[BATCH];
	static const void *pointers[BATCH];
	int taken = rte_eal_init(argc, argv);

	if (taken < 0 || argc != taken + 4)
		rte_exit(2, "usage: flows EAL_OPTIONS -- FLOWS KEY_BYTES ENTRIES\n");
	uint32_t flows = atoi(argv[taken + 1]);
	/* With no flags there are no locks, atomics or overflow chains. */
	struct rte_hash_parameters parameters = {
		.name = "flows", .key_len = atoi(argv[taken + 2]), .entries = atoi(argv[taken + 3]),
		.hash_func = crc, .socket_id = rte_socket_id(),
	};
	size_t before = allocated();
	uint64_t began = rte_rdtsc();
	struct rte_hash *table = rte_hash_create(&parameters);

	if (table == NULL)
		rte_exit(1, "cannot make the table\n");
	for (uint32_t number = 0; number < flows; number++) {
		struct key key = flow(number);

		if (rte_hash_add_key_data(table, &key, (void *)(uintptr_t)(number + 1)) < 0)
			rte_exit(1, "the table is full at %u flows\n", number);
	}
	uint64_t filling = rte_rdtsc() - began, state = 1, digest = 0, spent = 0;

	for (int batch = 0; batch < BATCHES; batch++) {
		for (int i = 0; i < BATCH; i++) {
			state = state * 6364136223846793005 + 1;
			keys[i] = flow((state >> 32) * flows >> 32);
			pointers[i] = &keys[i];
		}
		uint64_t start = rte_rdtsc_precise();

		for (int first = 0; first < BATCH; first += BURST) {
			void *values[BURST];
			uint64_t hits, sum = 0;

			rte_hash_lookup_bulk_data(table, &pointers[first], BURST, &hits, values);
			for (int i = 0; i < BURST; i++)
				sum += hits >> i & 1 ? (uintptr_t)values[i] : 0;
			digest = digest * 31 + sum;
		}
		spent += rte_rdtsc_precise() - start;
	}
	printf("%.2f %016" PRIx64 " %zu %.6f\n", BATCHES * BATCH / seconds(spent) / 1e6, digest, allocated() - before,
	       seconds(filling));
	rte_hash_free(table);
	return rte_eal_cleanup();
}
