/* mlx5's flow actions (`mlx5_ib_create_modify_header` and its neighbours in hw/mlx5/fs.c). */
#include "model.h"

#include <rdma/mlx5_user_ioctl_cmds.h>
#include <rdma/mlx5_user_ioctl_verbs.h>

enum { SET = 1, DSCP = 6 };
enum layer { LINK, IPV4, IPV6, TCP, UDP };

/* `MLX5_ACTION_IN_FIELD_OUT_*` in Linux's mlx5_ifc.h. `is_in_l4_sum`: TCP's and UDP's checksums cover it. */
static const struct field { enum layer layer; unsigned offset, len; bool is_in_l4_sum; } fields[] = {
	[0x01] = { LINK, 6, 4, false }, [0x02] = { LINK, 10, 2, false }, [0x04] = { LINK, 0, 4, false }, [0x05] = { LINK, 4, 2, false },
	[0x08] = { TCP, 0, 2, true }, [0x09] = { TCP, 2, 2, true }, [0x0b] = { UDP, 0, 2, true }, [0x0c] = { UDP, 2, 2, true },
	[0x0d] = { IPV6, 8, 4, true }, [0x0e] = { IPV6, 12, 4, true }, [0x0f] = { IPV6, 16, 4, true }, [0x10] = { IPV6, 20, 4, true },
	[0x11] = { IPV6, 24, 4, true }, [0x12] = { IPV6, 28, 4, true }, [0x13] = { IPV6, 32, 4, true }, [0x14] = { IPV6, 36, 4, true },
	[0x15] = { IPV4, 12, 4, true }, [0x16] = { IPV4, 16, 4, true }, [0x0a] = { IPV4, 8, 1, false }, [0x47] = { IPV6, 7, 1, false },
};

/* A `set_action_in` has the type and the field, an offset and a length in bits, and the value. Only whole fields are modelled. */
static bool is_valid(const uint8_t *command)
{
	unsigned number = be16_at(command) & 0xfff, bits = number == DSCP ? 6 : number < LENGTH(fields) ? 8 * fields[number].len : 0;

	return command[0] >> 4 == SET && bits && be16_at(command + 2) == bits % 32 && !(big_endian(command + 4, 4) >> bits);
}

int create_modification(struct context *context)
{
	size_t len;
	const uint8_t *commands = bytes_attribute(MLX5_IB_ATTR_CREATE_MODIFY_HEADER_ACTIONS_PRM, &len);
	struct rewrite *rewrite;

	if (!len || len % 8 || number_attribute(MLX5_IB_ATTR_CREATE_MODIFY_HEADER_FT_TYPE) != MLX5_IB_UAPI_FLOW_TABLE_TYPE_NIC_RX)
		return EINVAL;
	if (len > sizeof(rewrite->commands))
		return EOPNOTSUPP;
	for (size_t at = 0; at < len; at += 8)
		if (!is_valid(commands + at))
			return EINVAL;
	rewrite = MAKE(rewrite, context);
	rewrite->count = len / 8;
	memcpy(rewrite->commands, commands, len);
	set_handle_attribute(MLX5_IB_ATTR_CREATE_MODIFY_HEADER_HANDLE, rewrite->object.handle);
	return 0;
}

int create_reformat(struct context *context)
{
	if (number_attribute(MLX5_IB_ATTR_CREATE_PACKET_REFORMAT_TYPE) != MLX5_IB_UAPI_FLOW_ACTION_PACKET_REFORMAT_TYPE_L2_TUNNEL_TO_L2 ||
	    number_attribute(MLX5_IB_ATTR_CREATE_PACKET_REFORMAT_FT_TYPE) != MLX5_IB_UAPI_FLOW_TABLE_TYPE_NIC_RX)
		return EOPNOTSUPP;
	struct rewrite *rewrite = MAKE(rewrite, context);

	rewrite->decapsulates = true;
	set_handle_attribute(MLX5_IB_ATTR_CREATE_PACKET_REFORMAT_HANDLE, rewrite->object.handle);
	return 0;
}

/* RFC 1624. */
static void adjust(uint8_t *checksum, const uint8_t *old, const uint8_t *new, unsigned len)
{
	unsigned sum = ~be16_at(checksum) & 0xffff;

	for (unsigned at = 0; at < len; at += 2)
		sum += (~be16_at(old + at) & 0xffff) + be16_at(new + at);
	while (sum >> 16)
		sum = (sum & 0xffff) + (sum >> 16);
	put_be16(checksum, ~sum);
}

static void set_field(const uint8_t *command, uint8_t *frame, const struct headers *at)
{
	unsigned number = be16_at(command) & 0xfff;
	enum layer ip = at->type == 0x0800 ? IPV4 : IPV6, transport = at->protocol == 6 ? TCP : UDP;
	struct field field = number == DSCP ? (struct field){ ip, 0, 2, false } : fields[number];
	bool has_ports = at->l4 && !at->fragment && (at->protocol == 6 || at->protocol == 17);

	if (field.layer != LINK && !(at->l3 && (field.layer == ip || (has_ports && field.layer == transport))))
		return complain("a flow sets field %#x, which its frame lacks", number);
	uint8_t *header = frame + (field.layer == LINK ? 0 : field.layer == ip ? at->l3 : at->l4), *words = header + field.offset / 2 * 2, old[4];
	uint8_t *l4_sum = frame + at->l4 + (transport == TCP ? 16 : 6);
	unsigned len = field.len < 2 ? 2 : field.len, shift = ip == IPV4 ? 2 : 6;

	memcpy(old, words, len);
	if (number == DSCP)
		put_be16(words, (be16_at(words) & ~(63 << shift)) | command[7] << shift);
	else
		memcpy(header + field.offset, command + 8 - field.len, field.len);
	if (field.layer == IPV4)
		adjust(header + 10, old, words, len);
	if (field.is_in_l4_sum && has_ports && (transport == TCP || be16_at(l4_sum))) {
		adjust(l4_sum, old, words, len);
		if (transport == UDP && !be16_at(l4_sum))
			put_be16(l4_sum, 0xffff);
	}
}

void modify_headers(const struct rewrite *rewrite, uint8_t *frame, unsigned len)
{
	struct headers at = parse(frame, len);

	for (unsigned i = 0; i < rewrite->count; i++)
		set_field(rewrite->commands[i], frame, &at);
}
