/* The two rings through which the card's firmware passes messages between the VF and its PF (iavf_adminq.c). */
#include "model.h"

enum { DONE = 1, COMPLETE = 2, LARGE_BUFFER = 1 << 9, READ_BUFFER = 1 << 10, HAS_BUFFER = 1 << 12 };
enum { TO_PF = 0x0801, TO_VF = 0x0802, SHUT_DOWN = 0x0003, SIZE_MASK = 0x3ff, OVERFLOW = 1 << 29, ADMIN_QUEUE_CAUSE = 1 << 30 };
static const uint32_t ENABLE = 1U << 31;

struct descriptor {
	uint16_t flags, command, len, result;
	uint32_t operation, status, unused[2], address_high, address_low;
};

/* The size of a ring whose length register is at `offset`, or 0 if that is off. */
static unsigned size_at(struct vf *vf, unsigned offset)
{
	uint32_t value = LOAD(REGISTER(vf, offset));

	return value & ENABLE ? value & SIZE_MASK : 0;
}

static struct descriptor *descriptor_at(struct vf *vf, unsigned high, unsigned low, unsigned slot)
{
	return reach(vf, ((uint64_t)*REGISTER(vf, high) << 32 | *REGISTER(vf, low)) + slot * sizeof(struct descriptor), sizeof(struct descriptor));
}

static void *buffer_of(struct vf *vf, const struct descriptor *it)
{
	if (!(it->flags & HAS_BUFFER) || it->len > 4096 || (it->len > 512 && !(it->flags & LARGE_BUFFER)))
		return complain(vf, "an admin descriptor of %u bytes has the flags %#x", it->len, it->flags), NULL;
	return reach(vf, (uint64_t)it->address_high << 32 | it->address_low, it->len);
}

void send_to_vf(struct vf *vf, uint32_t operation, int32_t status, const void *body, size_t len)
{
	unsigned size = vf->bar && !vf->is_removed ? size_at(vf, ARQ_LEN) : 0;

	if (!size)
		return;
	unsigned head = *REGISTER(vf, ARQ_HEAD);

	if (head == LOAD(REGISTER(vf, ARQ_TAIL))) {
		*REGISTER(vf, ARQ_LEN) |= OVERFLOW;
		return;
	}
	struct descriptor *it = descriptor_at(vf, ARQ_HIGH, ARQ_LOW, head);
	void *buffer = it && it->len >= len ? buffer_of(vf, it) : NULL;

	if (!buffer)
		return;
	if (len)
		memcpy(buffer, body, len);
	*it = (struct descriptor){ it->flags | DONE | COMPLETE, TO_VF, len, 0, operation, status, { 0 }, it->address_high, it->address_low };
	STORE(REGISTER(vf, ARQ_HEAD), (head + 1) % size);
	STORE(REGISTER(vf, INTERRUPT_CAUSE), ADMIN_QUEUE_CAUSE);
	vf->now.pending_vectors |= 1;
}

void run_admin_queue(struct vf *vf)
{
	for (unsigned size, head; (size = size_at(vf, ATQ_LEN)) && (head = *REGISTER(vf, ATQ_HEAD)) != LOAD(REGISTER(vf, ATQ_TAIL));) {
		struct descriptor *it = descriptor_at(vf, ATQ_HIGH, ATQ_LOW, head);
		_Alignas(8) uint8_t body[4096];

		if (!it || vf->is_silent)
			return;
		struct descriptor request = *it;
		const void *buffer = request.len ? buffer_of(vf, it) : NULL;

		if (buffer)
			memcpy(body, buffer, request.len);
		it->flags |= DONE | COMPLETE;
		STORE(REGISTER(vf, ATQ_HEAD), (head + 1) % size);
		if (request.command == TO_PF && (!request.len || (buffer && request.flags & READ_BUFFER)))
			handle_message(vf, request.operation, body, request.len);
		else if (request.command != SHUT_DOWN)
			complain(vf, "the admin command %#x, with the flags %#x", request.command, request.flags);
	}
}
