/* DPDK's side of the `toeplitz` benchmark; rss/benches/toeplitz.rs is ours.
 * Prints each method, its millions of hashes a second, and a digest of the results. */
#include <stdio.h>
#include <string.h>
#include <time.h>

#include <rte_thash.h>

enum { TUPLES = 1024, BURST = 32, LEN = 12, KEY_LEN = 40 };

static const uint8_t key[KEY_LEN] __attribute__((aligned(4))) = {
	0x6d, 0x5a, 0x56, 0xda, 0x25, 0x5b, 0x0e, 0xc2, 0x41, 0x67, 0x25, 0x3d, 0x43, 0xa3,
	0x8f, 0xb0, 0xd0, 0xca, 0x2b, 0xcb, 0xae, 0x7b, 0x30, 0xb4, 0x77, 0xcb, 0x2d, 0xa3,
	0x80, 0x30, 0xf2, 0x0c, 0x6a, 0x42, 0xb7, 0x3b, 0xbe, 0xac, 0x01, 0xfa,
};

/* Each method gets the tuples and the key in the form that it likes best. */
static uint8_t bytes[TUPLES][LEN], *pointers[TUPLES];
static uint32_t words[TUPLES][LEN / 4], key_words[KEY_LEN / 4], hashes[TUPLES];
static uint64_t matrices[KEY_LEN] __attribute__((aligned(64)));

static void softrss_be(int first)
{
	for (int i = first; i < first + BURST; i++)
		hashes[i] = rte_softrss_be(words[i], LEN / 4, (const uint8_t *)key_words);
}

#ifdef RTE_THASH_GFNI_DEFINED
static void gfni_bulk(int first)
{
	rte_thash_gfni_bulk(matrices, LEN, &pointers[first], &hashes[first], BURST);
}
#endif

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

static inline __attribute__((always_inline)) void measure(const char *name, void (*hash_burst)(int))
{
	double start = now(), passes = 0;
	uint32_t digest = 0;

	for (; now() - start < 0.3; passes += 100)
		for (int pass = 0; pass < 100; pass++) {
			for (int first = 0; first < TUPLES; first += BURST)
				hash_burst(first);
			__asm__ volatile("" : : "r"(hashes), "r"(words), "r"(pointers) : "memory");
		}
	double rate = passes * TUPLES / (now() - start) / 1e6;

	for (int i = 0; i < TUPLES; i++)
		digest = digest * 31 + hashes[i];
	printf("%s %.1f %08x\n", name, rate, digest);
}

int main(void)
{
	uint32_t state = 1;

	for (int i = 0; i < TUPLES; i++) {
		for (int j = 0; j < LEN; j++) {
			state = state * 1664525 + 1013904223;
			bytes[i][j] = state >> 24;
			words[i][j / 4] = words[i][j / 4] << 8 | bytes[i][j];
		}
		pointers[i] = bytes[i];
	}
	rte_convert_rss_key((const uint32_t *)key, key_words, KEY_LEN);
	rte_thash_complete_matrix(matrices, key, KEY_LEN);
#ifdef RTE_THASH_GFNI_DEFINED
	measure("rte_thash_gfni_bulk", gfni_bulk);
#endif
	measure("rte_softrss_be", softrss_be);
	return 0;
}
