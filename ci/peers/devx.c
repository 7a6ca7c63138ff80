/* Prints the command that DPDK's librte_common_mlx5 makes of each line of its input, in hexadecimal.
 *
 *   create PD UAR CQ LOG_PAGE RECEIVES LOG_STRIDE BLOCKS TS_FORMAT RECORD_UMEM RECORD RING_UMEM RING USER
 *   modify OPCODE QPN PEER
 *
 * It stands in for libmlx5 and for DPDK's allocator, so no device and no EAL are needed. Debian ships no
 * header for this library; the two structs are its ABI in release 22.11. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct attributes {
	uint32_t domain:24, uar:24, queue:24, log_page:5, receives:17, log_stride:3, blocks:17, time_format:2, has_record:1;
	uint32_t record_memory;
	uint64_t record_offset;
	uint32_t ring_memory;
	uint64_t ring_offset;
	uint32_t user:24, unused:1;
};
struct object { void *handle; int number; };

struct object *mlx5_devx_cmd_create_qp(void *context, struct attributes *);
int mlx5_devx_cmd_modify_qp_state(struct object *, uint32_t opcode, uint32_t peer);

void *rte_zmalloc_socket(const char *name, size_t size, unsigned alignment, int node)
{
	(void)name, (void)alignment, (void)node;
	return calloc(1, size);
}

int mlx5dv_devx_obj_modify(void *object, const uint8_t *in, size_t in_len, void *out, size_t out_len)
{
	(void)object, (void)out;
	for (size_t i = 0; i < in_len; i++)
		printf("%02x", in[i]);
	printf(" %zu\n", out_len);
	return 0;
}

void *mlx5dv_devx_obj_create(void *context, const uint8_t *in, size_t in_len, void *out, size_t out_len)
{
	mlx5dv_devx_obj_modify(context, in, in_len, out, out_len);
	return out;
}

int main(void)
{
	uint64_t n[13];

	for (char verb[8]; scanf("%7s", verb) == 1;) {
		int creates = !strcmp(verb, "create");

		for (int i = 0; i < (creates ? 13 : 3); i++)
			if (scanf("%" SCNu64, &n[i]) != 1)
				return 2;
		if (creates ? !mlx5_devx_cmd_create_qp(NULL, &(struct attributes){ n[0], n[1], n[2], n[3], n[4], n[5], n[6], n[7], 1, n[8], n[9], n[10], n[11], n[12], 0 })
			    : mlx5_devx_cmd_modify_qp_state(&(struct object){ NULL, n[1] }, n[0], n[2]))
			return 1;
	}
	return 0;
}
