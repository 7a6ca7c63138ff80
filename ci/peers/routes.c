/* DPDK's side of the `routes` benchmark; lookup/benches/routes.rs is ours, and says what is printed.
 * routes EAL_OPTIONS -- ROUTES ADDRESSES */
#include <arpa/inet.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <rte_cycles.h>
#include <rte_debug.h>
#include <rte_eal.h>
#include <rte_fib.h>
#include <rte_fib6.h>
#include <rte_malloc.h>

enum { BURST = 32, MOST = 1 << 21 };

/* The type of an IPv6 address differs between versions, so those are passed as `void *`. */
static uint8_t prefixes[MOST][16], lengths[MOST], addresses6[MOST][16];
static uint32_t hops[MOST], addresses4[MOST];
static int routes, count, is_ipv6;

static double now(void)
{
	return (double)rte_rdtsc() / rte_get_tsc_hz();
}

static size_t allocated(void)
{
	struct rte_malloc_socket_stats stats;

	rte_malloc_get_socket_stats(rte_socket_id(), &stats);
	return stats.heap_allocsz_bytes;
}

static void parse(const char *text, uint8_t *address)
{
	is_ipv6 = strchr(text, ':') != NULL;
	if (inet_pton(is_ipv6 ? AF_INET6 : AF_INET, text, address) != 1)
		rte_exit(1, "a bad address: %s\n", text);
}

static uint32_t ipv4(const uint8_t *bytes)
{
	return (uint32_t)bytes[0] << 24 | bytes[1] << 16 | bytes[2] << 8 | bytes[3];
}

static void read_files(const char *route_path, const char *address_path)
{
	FILE *route_file = fopen(route_path, "r"), *address_file = fopen(address_path, "r");
	char text[64];

	if (!route_file || !address_file)
		rte_exit(1, "cannot open the files\n");
	while (routes < MOST && fscanf(route_file, " %63[^/]/%hhu %u", text, &lengths[routes], &hops[routes]) == 3)
		parse(text, prefixes[routes++]);
	for (; count < MOST && fscanf(address_file, "%63s", text) == 1; count++) {
		parse(text, addresses6[count]);
		addresses4[count] = ipv4(addresses6[count]);
	}
}

/* Returns NULL if the routes need more than `groups`. Next hops have four bytes, as in l3fwd. */
static void *load(uint32_t groups)
{
	struct rte_fib_conf conf4 = { .type = RTE_FIB_DIR24_8, .max_routes = routes, .dir24_8 = { RTE_FIB_DIR24_8_4B, groups } };
	struct rte_fib6_conf conf6 = { .type = RTE_FIB6_TRIE, .max_routes = routes, .trie = { RTE_FIB6_TRIE_4B, groups } };
	void *fib = is_ipv6 ? (void *)rte_fib6_create("fib", rte_socket_id(), &conf6) : rte_fib_create("fib", rte_socket_id(), &conf4);

	if (!fib)
		rte_exit(1, "cannot make the table\n");
	for (int i = 0; i < routes; i++)
		if (is_ipv6 ? rte_fib6_add(fib, (void *)prefixes[i], lengths[i], hops[i]) : rte_fib_add(fib, ipv4(prefixes[i]), lengths[i], hops[i])) {
			is_ipv6 ? rte_fib6_free(fib) : rte_fib_free(fib);
			return NULL;
		}
	return fib;
}

int main(int argc, char **argv)
{
	double start = 0, passes = 0;
	uint64_t digest = 0, found[BURST];
	void *fib = NULL;

	if (rte_eal_init(argc, argv) < 0)
		return 1;
	read_files(argv[argc - 2], argv[argc - 1]);
	size_t before = allocated();

	for (uint32_t groups = is_ipv6 ? 1 << 14 : 1 << 8; !fib; groups *= 2) {
		start = now();
		fib = load(groups);
	}
	double loading = now() - start;

	for (start = now(); now() - start < 0.5; passes++) {
		digest = 0;
		for (int first = 0; first < count; first += BURST) {
			int burst = RTE_MIN(BURST, count - first);
			uint32_t sum = 0;

			if (is_ipv6)
				rte_fib6_lookup_bulk(fib, (void *)addresses6[first], found, burst);
			else
				rte_fib_lookup_bulk(fib, &addresses4[first], found, burst);
			for (int i = 0; i < burst; i++)
				sum += found[i];
			digest = digest * 31 + sum;
		}
	}
	printf("%f %" PRIu64 " %f %zu\n", passes * count / (now() - start) / 1e6, digest, loading, allocated() - before);
	return rte_eal_cleanup();
}
