/* The model's state, and the commands that change it. docs/testing.md lists them. */
#include "model.h"

#include <pthread.h>
#include <stdarg.h>
#include <sys/eventfd.h>
#include <time.h>

struct vf vfs[MAX_VFS];
int vf_count;
bool is_unviable, has_low_memlock;

static pthread_mutex_t mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;

int lock(void)
{
	return pthread_mutex_lock(&mutex);
}

void unlock(int *unused __attribute__((unused)))
{
	pthread_mutex_unlock(&mutex);
}

uint64_t milliseconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

void complain(const struct vf *vf, const char *format, ...)
{
	char text[200];
	va_list values;

	va_start(values, format);
	vsnprintf(text, sizeof(text), format, values);
	va_end(values);
	fprintf(stderr, "softvf: function %d: %s\n", vf->index, text);
}

static bool command_to(struct vf *vf, const char *name, const char *rest)
{
	unsigned first = 0, second = 0;
	int count = sscanf(rest, "%u %u", &first, &second);
	uint8_t *mac = vf->mac;
	const struct { const char *name; bool *flag; } switches[] = {
		{ "trust", &vf->is_trusted }, { "cut", &vf->is_cut }, { "silent", &vf->is_silent },
		{ "hang", &vf->is_hung }, { "spoil", &vf->spoils_descriptor }, { "lose", &vf->loses_message },
		{ "no-flr", &vf->lacks_flr }, { "old", &vf->is_old },
	};

	for (size_t i = 0; i < LENGTH(switches); i++)
		if (!strcmp(name, switches[i].name) && count == 1)
			return *switches[i].flag = first, true;
	if (!strcmp(name, "reset") && count == 1)
		reset(vf, true, first);
	else if (!strcmp(name, "reset-unannounced") && count == 1)
		reset(vf, false, first);
	else if (!strcmp(name, "remove") && vf->bar)
		vf->is_removed = true, memset(vf->bar, 0xff, BAR_LEN);
	else if (!strcmp(name, "unbind") && vf->request >= 0)
		eventfd_write(vf->request, 1);
	else if (!strcmp(name, "port-vlan") && count == 1)
		vf->port_vlan = first;
	else if (!strcmp(name, "spare-pairs") && count == 1)
		vf->spare_pairs = first;
	else if (!strcmp(name, "address") && sscanf(rest, " %hhx:%hhx:%hhx:%hhx:%hhx:%hhx", mac, mac + 1, mac + 2, mac + 3, mac + 4, mac + 5) == 6)
		vf->has_fixed_mac = true;
	else if (!strcmp(name, "generate") && count == 2)
		pin_device_thread(first), STORE(&vf->batch, second);
	else
		return false;
	return true;
}

EXPORT bool softvf_command(const char *text)
{
	LOCKED;
	char name[32];
	int index, used;

	configure();
	if (!strcmp(text, "i40e") || !strcmp(text, "ice")) {
		EACH_VF(vf)
			vf->is_ice = text[1] == 'c';
		return true;
	}
	if (sscanf(text, "unviable %d", &index) == 1)
		return is_unviable = index, true;
	if (sscanf(text, "low-memlock %d", &index) == 1)
		return has_low_memlock = index, true;
	return sscanf(text, "%31s %d%n", name, &index, &used) == 2 && index >= 0 && index < vf_count && command_to(&vfs[index], name, text + used);
}

/* The pairs of queues that the PF has given a function. */
EXPORT int softvf_pairs(int index)
{
	LOCKED;
	return vfs[index].pairs;
}

void configure(void)
{
	static bool is_done;

	if (is_done)
		return;
	is_done = true;
	char *wires = strdupa(getenv("SOFTVF_WIRES") ?: ""), *commands = strdupa(getenv("SOFTVF_COMMANDS") ?: "");

	for (char *wire; vf_count < MAX_VFS && (wire = strtok_r(wires, " ", &wires)); vf_count++) {
		struct vf *vf = &vfs[vf_count];

		*vf = (struct vf){ .index = vf_count, .file = -1, .socket = -1, .container = -1, .request = -1, .is_ice = true, .is_trusted = true, .pairs = 4, .spare_pairs = 12 };
		snprintf(vf->wire, sizeof(vf->wire), "%s", wire);
		memset(vf->interrupts, -1, sizeof(vf->interrupts));
	}
	for (char *command; (command = strtok_r(commands, ";", &commands));)
		if (!softvf_command(command))
			fprintf(stderr, "softvf: cannot do `%s`\n", command);
}
