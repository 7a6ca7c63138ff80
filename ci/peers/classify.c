/* DPDK's side of the `classify` benchmark; lookup/benches/classify.rs is ours. After the EAL's arguments it takes
 * files of rules and of keys. For each algorithm that the CPU has, it prints millions of keys a second, the seconds
 * to build, the bytes taken and a digest of the answers. */
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>

#include <rte_acl.h>
#include <rte_byteorder.h>
#include <rte_cycles.h>
#include <rte_eal.h>
#include <rte_malloc.h>

enum { BURST = 32, MAX_RULES = 1 << 17, MAX_KEYS = 1 << 17 };
enum { PROTOCOL, SOURCE, DESTINATION, SOURCE_PORT, DESTINATION_PORT, FIELDS };

/* In network order. */
struct key {
	uint8_t protocol;
	uint32_t source, destination;
	uint16_t source_port, destination_port;
};

RTE_ACL_RULE_DEF(rule, FIELDS);

#define FIELD(index, kind, input, member) \
	{ RTE_ACL_FIELD_TYPE_##kind, sizeof(((struct key *)0)->member), index, input, offsetof(struct key, member) }

static const struct rte_acl_config config = {
	.num_categories = 1,
	.num_fields = FIELDS,
	.defs = {
		FIELD(PROTOCOL, BITMASK, 0, protocol),
		FIELD(SOURCE, MASK, 1, source),
		FIELD(DESTINATION, MASK, 2, destination),
		FIELD(SOURCE_PORT, RANGE, 3, source_port),
		FIELD(DESTINATION_PORT, RANGE, 3, destination_port),
	},
};

static const struct {
	const char *name;
	enum rte_acl_classify_alg id;
} algorithms[] = {
	{ "scalar", RTE_ACL_CLASSIFY_SCALAR },
	{ "sse", RTE_ACL_CLASSIFY_SSE },
	{ "neon", RTE_ACL_CLASSIFY_NEON },
	{ "avx2", RTE_ACL_CLASSIFY_AVX2 },
	{ "avx512x16", RTE_ACL_CLASSIFY_AVX512X16 },
	{ "avx512x32", RTE_ACL_CLASSIFY_AVX512X32 },
};

static struct rule rules[MAX_RULES];
static struct key keys[MAX_KEYS];
static const uint8_t *pointers[MAX_KEYS];
static uint32_t answers[MAX_KEYS];

static int read_numbers(FILE *file, uint32_t *numbers, int count)
{
	while (count > 0 && file && fscanf(file, "%u", numbers++) == 1)
		count--;
	return count == 0;
}

/* The first rule wins, and each one's value is its line's number. */
static uint32_t read_rules(FILE *file)
{
	uint32_t count = 0, line[9];

	for (; count < MAX_RULES && read_numbers(file, line, 9); count++)
		rules[count] = (struct rule){
			.data = { .category_mask = 1, .priority = MAX_RULES - count, .userdata = count + 1 },
			.field = {
				[PROTOCOL] = { .value.u8 = line[8], .mask_range.u8 = line[8] ? 0xff : 0 },
				[SOURCE] = { .value.u32 = line[0], .mask_range.u32 = line[1] },
				[DESTINATION] = { .value.u32 = line[2], .mask_range.u32 = line[3] },
				[SOURCE_PORT] = { .value.u16 = line[4], .mask_range.u16 = line[5] },
				[DESTINATION_PORT] = { .value.u16 = line[6], .mask_range.u16 = line[7] },
			},
		};
	return count;
}

static uint32_t read_keys(FILE *file)
{
	uint32_t count = 0, line[5];

	for (; count < MAX_KEYS && read_numbers(file, line, 5); count++) {
		keys[count] = (struct key){ line[4], rte_cpu_to_be_32(line[0]), rte_cpu_to_be_32(line[1]),
					    rte_cpu_to_be_16(line[2]), rte_cpu_to_be_16(line[3]) };
		pointers[count] = (const uint8_t *)&keys[count];
	}
	return count;
}

static double now(void)
{
	return (double)rte_get_timer_cycles() / rte_get_timer_hz();
}

static size_t allocated(void)
{
	struct rte_malloc_socket_stats stats;
	size_t bytes = 0;

	for (unsigned int nth = 0; nth < rte_socket_count(); nth++)
		if (rte_malloc_get_socket_stats(rte_socket_id_by_idx(nth), &stats) == 0)
			bytes += stats.heap_allocsz_bytes;
	return bytes;
}

int main(int argc, char **argv)
{
	int used = rte_eal_init(argc, argv);

	if (used < 0 || argc - used != 3)
		rte_exit(2, "usage: classify EAL-ARGUMENTS -- RULES KEYS\n");
	uint32_t rule_count = read_rules(fopen(argv[used + 1], "r")), key_count = read_keys(fopen(argv[used + 2], "r"));
	struct rte_acl_param parameters = { "classify", SOCKET_ID_ANY, sizeof(struct rule), rule_count };
	size_t before = allocated();
	double start = now();
	struct rte_acl_ctx *acl = rte_acl_create(&parameters);

	if (!acl || rte_acl_add_rules(acl, (struct rte_acl_rule *)rules, rule_count) || rte_acl_build(acl, &config))
		rte_exit(1, "rte_acl cannot build these %u rules\n", rule_count);
	double build = now() - start;
	size_t bytes = allocated() - before;

	for (size_t nth = 0; nth < RTE_DIM(algorithms); nth++) {
		double passes = 0;
		uint32_t digest = 0;

		if (rte_acl_set_ctx_classify(acl, algorithms[nth].id))
			continue;
		for (start = now(); now() - start < 0.3; passes++)
			for (uint32_t first = 0; first + BURST <= key_count; first += BURST)
				rte_acl_classify(acl, &pointers[first], &answers[first], BURST, 1);
		double rate = passes * key_count / (now() - start) / 1e6;

		for (uint32_t i = 0; i < key_count; i++)
			digest = digest * 31 + answers[i];
		printf("%s %.2f %.4f %zu %08x\n", algorithms[nth].name, rate, build, bytes, digest);
	}
	return rte_eal_cleanup();
}
